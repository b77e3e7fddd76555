"""The operating system: IPC, child processes, host resources and process groups."""
