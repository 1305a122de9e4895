"""What runs inside a program that vramgov has started."""
