"""Pure functions from positions and a mask to each rank's steps. Nothing here sends or runs."""
