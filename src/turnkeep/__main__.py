from turnkeep.cli.main import main

main(prog_name="turnkeep")
