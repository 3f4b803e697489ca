"""What lets a program that was written for LangChain's Deep Agents run on Forkback.

The harness imports `agent` and `arguments`, which load nothing of LangChain's. They import the
other modules only when a program passes one of its objects or calls `invoke`.
"""

from forkback.langchain.files import create_file_data, file_data_to_string

__all__ = ["create_file_data", "file_data_to_string"]
