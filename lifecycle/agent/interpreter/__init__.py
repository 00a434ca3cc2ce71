"""The server behind `run_code`. It is an ordinary program in the guest, apart from the agent."""
