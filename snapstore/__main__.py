from snapstore.cli import command

command()
