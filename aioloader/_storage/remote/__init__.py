"""Objects in a store or on an HTTP server."""
