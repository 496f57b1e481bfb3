"""What is installed here and ours to use, and how to read what IREE's tools print."""
