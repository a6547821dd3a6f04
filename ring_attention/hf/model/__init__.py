"""What every enabled model gets: its attention, its `forward`, and the checks of both."""
