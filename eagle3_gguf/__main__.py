from eagle3_gguf.cli.main import main

main()
