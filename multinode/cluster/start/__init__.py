"""Starting: which rank a process is, where the others are, and which GPU and interface it takes."""
