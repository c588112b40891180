"""`anynpu record`: learns the limits of standard operators from a real chip."""
