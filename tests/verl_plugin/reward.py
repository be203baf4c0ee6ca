def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """The share of the response that is even digits, which a tiny model learns in a few steps."""
    return sum(map(solution_str.count, "02468")) / max(1, len(solution_str))
