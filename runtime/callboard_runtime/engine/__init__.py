"""Runs plans on a back end, and steers each sequence by what it has drawn so far."""
