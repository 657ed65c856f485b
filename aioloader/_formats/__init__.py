"""The formats, which turn bytes into samples. Each is a module or folder, and knows no loader."""
