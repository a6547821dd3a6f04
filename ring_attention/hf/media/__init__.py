"""Images, video and sound: their names in a batch, the ways to cut them, and who takes which."""
