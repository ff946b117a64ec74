"""The machine around us: files, people's spreadsheets, threads, memory and progress."""
