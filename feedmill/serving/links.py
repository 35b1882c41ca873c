"""From the small numbers that an older MindIE engine gives requests to their ids."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from feedmill.serving.load import ProfileFacts

Links = dict[str, set[str]]


def _links_of(profiles: Iterable[ProfileFacts]) -> Links:
    links: Links = defaultdict(set)
    for number, rid in (link for profile in profiles for link in profile.links):
        links[number].add(rid)
    return dict(links)


def resolve_links(profiles: Sequence[ProfileFacts], workers: set[int]) -> tuple[list[list[str]], set[str]]:
    """Each profile's ids by their codes, and the numbers that stay because they are linked to several requests."""
    shared = _links_of(profiles)
    if all(re.fullmatch(r"-?[0-9]+", number) for number in shared):
        shared = {}  # integers repeat between instances
    resolved, ambiguous = [], set[str]()
    for place, profile in enumerate(profiles):
        links = _links_of([profile])
        if place in workers:
            parents = [other for other in profiles if other.host == profile.host and profile.ppid in other.pids]
            links = (_links_of(parents) if parents else shared) | links
        ambiguous.update(raw_id for raw_id in profile.ids if len(links.get(raw_id, ())) > 1)
        resolved.append([min(links[each]) if len(links.get(each, ())) == 1 else each for each in profile.ids])
    return resolved, ambiguous
