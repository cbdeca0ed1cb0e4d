# The settings that trade one cost of a search against another. None can change a result.

cdef enum:  # Which path a search takes.
    # Coding a block of rows costs about as much as scanning it for ten queries, and only more queries repay that.
    LEAST_QUERIES_TO_SCREEN = 16
    LEAST_QUERIES_TO_SCREEN_WITHOUT_BYTE_DOT = 24
    # Bounds prune little until many times k rows have been seen.
    LEAST_ROWS_TO_SCREEN_FOR_EACH_PLACE = 24
    LEAST_ROWS_TO_SCREEN = 512
    # An index reads its stored codes once for each query. For this many, coding its rows again in bytes is quicker.
    LEAST_QUERIES_TO_RECODE = 48

cdef enum:  # How queries are grouped.
    QUERIES_IN_A_SCAN = 128  # enough to repay unpacking, and few enough that their heaps stay in cache
    QUERIES_IN_A_SCREEN = 512  # coding a row costs more than unpacking it, so more queries share it
    RANKS_IN_A_GROUP = 1 << 19  # a large k makes groups smaller, or every step through a heap would wait for memory
    # With fewer queries for each thread, threads divide the rows instead, so that each row is read only once.
    QUERIES_FOR_A_SCANNING_THREAD = 16
    QUERIES_FOR_A_SCREENING_THREAD = 32
    QUERIES_FOR_AN_INDEX_THREAD = 2

cdef enum:  # When screening gives way to the scan.
    PAIR_COST = 6  # scoring one pair of a row and a query on its own costs as much as this many in a scan
    MOST_CANDIDATES_IN_A_BLOCK = 32  # of an index. With CANDIDATES_SCORED_TOGETHER, it must not exceed SCORED_ROWS
    MOST_BLOCKS_SCANNED = 128  # before bounds get another try. The scans double up to this

cdef enum:  # How an index hides the wait for memory.
    CODES_AHEAD = 2048  # bytes between the prefetch and the use of codes, in each of the four streams
    MOST_PREFETCHED_BYTES = 1024  # of a candidate; the hardware fetches the rest of a wider row
    # Candidates are scored in batches, one batch late. Longer waits save calls, but leave the floor low for longer.
    CANDIDATES_SCORED_TOGETHER = 16
    MOST_BLOCKS_WAITED = 32
