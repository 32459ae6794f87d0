"""A paged cache in many registrations, as inference engines keep one. The work:

fetch  Rank 0 reads `blocks` blocks of `size` bytes in one transfer, while rank 1 sleeps. Each rank
       has a pool of twice as many, registered in `registrations` parts. Each transfer picks other
       blocks at random.
"""
