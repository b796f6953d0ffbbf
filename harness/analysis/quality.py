"""Fidelity in plain words."""

FAITHFUL_KL = 0.05
FAITHFUL_KL_MAX = 2.0
BROKEN_KL = 2.0

FAITHFUL, DEGRADED, BROKEN, NOT_SCORED = "faithful", "degraded", "broken", "not scored"
BEST_FIRST = (FAITHFUL, DEGRADED, BROKEN)

MEANINGS = {
    FAITHFUL: f"kl at most {FAITHFUL_KL:g}, and no position above {FAITHFUL_KL_MAX:g}",
    DEGRADED: f"it predicts noticeably unlike the reference (kl above {FAITHFUL_KL:g}, "
    f"or some position above {FAITHFUL_KL_MAX:g})",
    BROKEN: f"its predictions have little to do with the reference's (kl above {BROKEN_KL:g}, or not finite)",
}


def fidelity_word(kl: float | None, kl_max: float | None) -> str:
    if kl is None:
        return NOT_SCORED
    if not kl <= BROKEN_KL:  # NaN too
        return BROKEN
    return FAITHFUL if kl <= FAITHFUL_KL and (kl_max or 0) <= FAITHFUL_KL_MAX else DEGRADED
