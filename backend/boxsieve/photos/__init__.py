"""Bytes to pixels, scaling, and masks as run lengths: what the server and the client must agree on."""
