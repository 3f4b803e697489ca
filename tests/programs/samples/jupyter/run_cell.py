"""Run the first argument as a cell in the kernel, as a notebook would."""

import sys

from jupyter_client import BlockingKernelClient

client = BlockingKernelClient(connection_file="kernel.json")
client.load_connection_file()
client.start_channels(hb=False)
client.wait_for_ready(timeout=60)
reply = client.execute_interactive(sys.argv[1], timeout=60)
sys.exit(reply["content"]["status"] != "ok")
