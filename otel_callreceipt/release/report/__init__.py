"""What went wrong, for people: one HTML file for many calls, and one call's timeline in the terminal."""
