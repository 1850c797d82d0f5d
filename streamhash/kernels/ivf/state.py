"""The records that the inverted-list search reads and writes."""

from streamhash.kernels.flat.rows import MappedFile, Scorer
from streamhash.kernels.records import FloatPointer, IntPointer, LongPointer, record

CANDIDATE_CAPACITY = 512  # leaves whose rows can wait for rescoring
MIN_HIT_COUNT = 10  # the termination rule always has at least this many hits as evidence
LISTS_PROBED, ROWS_SCANNED, ROWS_RESCORED = range(3)  # the counters


@record
class SegmentRecord:
    file: MappedFile
    first_list: int  # lists are numbered across segments, and each segment starts at a multiple of 32
    list_count: int
    origin: int
    rotation: int
    directions: int  # along which the codes of rows have almost no error
    direction_count: int
    centroid_blocks: int
    centroids: int
    list_data: int
    list_offsets: LongPointer  # in bytes from list_data
    leaf_counts: IntPointer
    # An entry id is `slot << row_bits | row_index`. A slot without a live shard maps to an empty shard.
    row_bits: int
    slot_count: int
    shard_indices: IntPointer


@record
class SearchParameters:
    """What a QueryPlan passes to the kernel."""

    is_filtered: int  # whether any entry may be deleted or unselected
    max_leaf_count: int  # beyond this, an exhaustive search is cheaper, and the query ends as INCOMPLETE
    termination_factor: float
    sample_termination_factor: float  # for queries in the distribution of the sample queries
    max_rescoring_miss_rate: float


@record
class Evidence:
    """Where a row was found. Its eight fields are copied and averaged as one vector."""

    leaf_score: float
    leaf_rank: float
    leaf_radius: float
    leaf_error: float  # of the distance to the leaf's centroid, from rounding the query
    list_score: float
    list_rank: float
    list_radius: float
    row_error: float  # the standard error of a typical row's estimate


@record
class ProbedHeader:
    """A leaf header of a probed list."""

    address: int
    first_leaf: int  # the address of the leaf of lane 0
    segment_index: int
    tables: int
    slope: float
    intercept: float
    list_score: float
    list_rank: float
    list_radius: float


@record
class CandidateLeaf:
    """A scanned leaf with rows that may be hits."""

    evidence: Evidence
    entry_ids: int
    segment_index: int


@record
class Frontier:
    """Scored lists or leaves, of which those with the lowest scores are visited next."""

    scores: FloatPointer  # NaN once visited, and after the last one
    count: int
    visited_count: int
    # The termination rule: visit a score while (score - center) * rank^(5/8) <= budget.
    center: float
    budget: float


@record
class SearchState:
    """One thread's buffers and the progress of its current query."""

    scorer: Scorer
    padded_dimension: int
    segments: int  # SegmentRecord array
    segment_count: int
    omits_zero_rows: int
    segment_of_block: IntPointer  # for each 32 lists
    sample_mean: int  # queries within sample_squared_radius of it are in the sample distribution
    sample_squared_radius: float
    zeros: int
    scratch: int

    # The query. With `uses_inner_product`, scores are estimated from q.x instead of |q - x|^2.
    uses_inner_product: int
    query_norm: float
    points: int  # the rotated query, per segment
    origin_terms: FloatPointer  # per segment: the part of an inner-product score that its origin contributes
    root_tables: int  # per segment
    root_slopes: FloatPointer
    root_intercepts: FloatPointer
    noisy_squared_norms: FloatPointer  # per segment: the part of |q|^2 that the errors of codes act on
    rounding_error: float  # of the rotation, as a distance
    termination_factor: float
    error_bound_factor: float  # standard errors that are subtracted from a row's estimate

    unmeasured: Frontier  # lower bounds of the scores of all lists
    lists: Frontier  # exact scores of the measured lists
    list_indices: IntPointer  # parallel to lists.scores
    list_bases: FloatPointer  # and their scores without the radius term
    leaves: Frontier  # 32 for each ProbedHeader
    leaf_bases: FloatPointer
    headers: int  # ProbedHeader array
    tables: int
    selected: IntPointer  # what the last selection took from a frontier
    selected_scores: FloatPointer
    addresses: LongPointer  # and where their centroids, headers or leaves are
    empty_leaf_count: int  # scanned leaves in which the filter rejected every candidate
    projection_sum: float  # of the query's squared projections on the directions of leaf centroids
    projection_count: int

    candidates: int  # CandidateLeaf array
    candidate_count: int
    estimates: FloatPointer  # 32 for each CandidateLeaf; NaN once rescored or rejected
    errors: FloatPointer
    lane_masks: LongPointer
    rescore_queue: IntPointer  # indices into `estimates` to rescore next
    row_references: LongPointer

    hit_count: int
    hits: LongPointer  # a heap of (key distance, slot)
    results: LongPointer  # the caller's heap of k (key distance, row address)
    result_count: int
    hit_evidence: int  # Evidence per slot
    mean_row_error: float
    threshold: float  # the score that a row must not exceed to become a hit
    rescored_count: int
