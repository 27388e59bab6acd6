"""Users' files that both sides read: credentials, folders of images, and labels."""
