"""A small transfer beside a large message. Both go from rank 1 to rank 0. The works:

read_beside   Rank 0 reads 64 KiB of a region, while a message of `size` bytes is arriving.
reply_beside  The 64 KiB are the reply to a call.
"""
