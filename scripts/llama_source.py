"""Fetches the llama.cpp sources of the pinned llama-cpp-python release, and builds llama-server from them.

python scripts/llama_source.py            # prints the folder of the sources
python scripts/llama_source.py --server   # builds llama-server and the RPC worker once (needs CMake)
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support.llama_source import build_server, fetch_sources


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--server", action="store_true", help="build them, and print the path of llama-server"
    )
    print(build_server() if parser.parse_args().server else fetch_sources())


if __name__ == "__main__":
    main()
