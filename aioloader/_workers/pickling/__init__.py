"""What a plain pickle would lose or change on its way to a fresh interpreter."""
