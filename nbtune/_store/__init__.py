"""What is kept on disk: records of races, compiled code and locks."""
