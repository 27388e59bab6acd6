"""Reads the user's credentials, image folders and labels, for both the client and the server."""
