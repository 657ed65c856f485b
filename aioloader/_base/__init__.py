"""What every layer shares: errors, array types, the loop thread and mapped memory."""
