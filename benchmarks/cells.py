"""What a table's cell can hold, apart from text, a plain number and null."""

from statistics import fmean


def rate(events):
    """Its exact 95% interval is added when it is rendered."""
    events = list(events)
    return {"count": sum(events), "of": len(events)} if events else None


def estimate(value, interval, digits=2):
    return {"value": round(value, digits), "interval": [round(float(end), digits) for end in interval]}


def percent(shares):
    """Their mean."""
    shares = list(shares)
    return {"percent": round(100 * fmean(shares))} if shares else None
