"""CarRacing's tyres and tile contacts, with less work.

Gymnasium spends most of its time on NumPy scalars, skid marks and repeated calls into Box2D.
Here each product is taken in the same order, so the forces are equal to the last bit.
"""

from math import copysign, sqrt
from typing import Any

from Box2D import b2ContactListener, b2Filter, b2Vec2
from gymnasium.envs.box2d import car_dynamics as stock

ROAD_GRIP = stock.FRICTION_LIMIT
GRASS_GRIP = stock.FRICTION_LIMIT * 0.6
STIFFNESS = 205000 * stock.SIZE * stock.SIZE
INERTIA = stock.WHEEL_MOMENT_OF_INERTIA
RADIUS = stock.WHEEL_R * stock.SIZE
AXLE = b2Vec2(1, 0)


class Tyres:
    """Takes over a car's controls and its `step`."""

    def __init__(self, car: Any) -> None:
        self._wheels = [(w, w.joint, index < 2) for index, w in enumerate(car.wheels)]
        self._steering = self._throttle = self._braking = 0.0
        car.steer = self.steer
        car.gas = self.gas
        car.brake = self.brake
        car.step = self.step

    def steer(self, angle: float) -> None:
        self._steering = float(angle)

    def gas(self, wanted: float) -> None:
        self._throttle += min(min(max(float(wanted), 0.0), 1.0) - self._throttle, 0.1)

    def brake(self, strength: float) -> None:
        self._braking = float(strength)

    def step(self, dt: float) -> None:
        drive = dt * stock.ENGINE_POWER * self._throttle / INERTIA
        braking = self._braking
        for wheel, joint, front in self._wheels:
            turn = (self._steering if front else 0.0) - joint.angle
            joint.motorSpeed = max(-3.0, min(50.0 * turn, 3.0))

            spin = wheel.omega
            if not front:
                spin += drive / (abs(spin) + 5.0)
            if braking >= 0.9:
                spin = 0.0
            elif braking > 0:
                spin -= copysign(min(15 * braking, abs(spin)), spin)

            axle = wheel.GetWorldVector(AXLE)
            velocity = wheel.linearVelocity
            cos = axle.x
            sin = axle.y
            vx = velocity.x
            vy = velocity.y
            along = (spin * RADIUS - (cos * vy - sin * vx)) * STIFFNESS
            across = -(cos * vx + sin * vy) * STIFFNESS
            demand = sqrt(along * along + across * across)
            grip = ROAD_GRIP if wheel.tiles else GRASS_GRIP
            if demand > grip:
                along = along / demand * grip
                across = across / demand * grip
            wheel.omega = spin - dt * along * RADIUS / INERTIA
            wheel.ApplyForceToCenter((across * cos - along * sin, across * sin + along * cos), True)


class Contacts(b2ContactListener):
    """Counts the tiles under each wheel, and rewards the first touch of each."""

    def __init__(self, env: Any) -> None:
        super().__init__()
        self._env = env
        # The hull's contacts only recolour tiles, and are half of all there are.
        for fixture in env.car.hull.fixtures:
            fixture.filterData = b2Filter(maskBits=0)

    def BeginContact(self, contact: Any) -> None:
        env = self._env
        (tile, wheel) = _tile_and_wheel(contact)
        wheel.tiles.add(tile)
        if not tile.road_visited:
            tile.road_visited = True
            env.reward += 1000.0 / len(env.track)
            env.tile_visited_count += 1
            if not tile.idx and env.tile_visited_count / len(env.track) > env.lap_complete_percent:
                env.new_lap = True

    def EndContact(self, contact: Any) -> None:
        tile, wheel = _tile_and_wheel(contact)
        if wheel is not None:  # or it is the hull's, from the first step
            wheel.tiles.discard(tile)


def _tile_and_wheel(contact: Any) -> tuple[Any, Any]:
    first = contact.fixtureA.body.userData
    second = contact.fixtureB.body.userData
    return (first, second) if hasattr(first, "idx") else (second, first)
