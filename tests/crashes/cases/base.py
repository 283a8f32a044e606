"""What every case has."""

from tests.support import holds, pattern


def seed_of(item):
    assert holds(item["first"], item["seed"]) and holds(item["second"], item["seed"] + 100), "a wrong byte"
    return item["seed"]


class Case:
    """`prepare` and `act` run in the victim, and only `act` is interrupted. The rest runs in the survivor.

    `meanwhile` runs while the victim is dead or stopped, and `check` once it has ended, with what it said.
    """

    def __init__(self, client):
        self.client, self.pool = client, client.pool("host")
        self.set_up()

    def item(self, seed):
        first, second = (self.pool.copy_from(pattern(n)) for n in (seed, seed + 100))
        return {"seed": seed, "first": first, "second": second}

    def set_up(self):
        pass

    def prepare(self):
        pass

    def meanwhile(self):
        pass

    def check(self, said, killed):
        pass
