from callboard.cli import app

app(prog_name="callboard")
