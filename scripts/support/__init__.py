"""What the scripts and the tests share. The entry points are one folder up."""
