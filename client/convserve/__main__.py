from convserve.cli import main

main(prog_name="convserve")
