"""The search for triggers that every inversion detector shares."""
