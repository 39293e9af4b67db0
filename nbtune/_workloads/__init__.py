"""Tuning a whole program under one budget."""
