"""Saves and restores the state that the user's code can change."""
