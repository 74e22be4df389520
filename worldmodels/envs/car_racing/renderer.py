"""Draws CarRacing's observation by warping a texture that is painted once for each track.

Gymnasium draws every polygon at 1000x800 and shrinks the result. The geometry here is the same;
the score digits and the stripes on the wheels are left out.
"""

import math
from functools import cache, lru_cache
from typing import Any

import cv2
import numpy as np
from gymnasium.envs.box2d import car_dynamics as dynamics
from gymnasium.envs.box2d import car_racing as stock

WINDOW = np.array([stock.WINDOW_W, stock.WINDOW_H])
FULL_ZOOM = stock.ZOOM * stock.SCALE
SQUARES = 40  # of grass, along each side of the field
OVERSAMPLE = 4
SHIFT = 4  # fractional bits of OpenCV's polygon coordinates
WHEEL_GAUGES = ((175, (0, 0, 255)), (200, (0, 0, 255)), (225, (51, 0, 255)), (250, (51, 0, 255)))


class CarRenderer:
    def __init__(self, side: int) -> None:
        """Frames are `side` pixels square, a multiple of 16."""
        self._side = side
        self._view_rows = side * 7 // 8  # the dashboard takes the rest
        # Texels of about two thirds of a pixel blur edges as much as Gymnasium's shrinking does.
        self._square = side * 3 // 8
        self._density = self._square / stock.GRASS_DIM
        self._texture = np.empty((SQUARES * self._square,) * 2 + (3,), np.uint8)

    def paint_track(self, env: Any) -> None:
        """Paint the grass, then the road, patch by patch at a finer scale for smooth edges."""
        square = self._square
        size = 2 * self._square
        grass = np.empty((size, size, 3), np.uint8)
        grass[:] = env.bg_color
        grass[:square, :square] = env.grass_color
        band = np.tile(grass, (1, SQUARES // 2, 1))
        self._texture.reshape(-1, *band.shape)[:] = band
        fine_grass = grass.repeat(OVERSAMPLE, 0).repeat(OVERSAMPLE, 1)

        corners = (np.array([poly for poly, _ in env.road_poly]) + stock.PLAYFIELD) * self._density
        colours = np.array([colour for _, colour in env.road_poly]).astype(int).tolist()
        spans = np.hstack([corners.min(1), corners.max(1)]) // size
        touching: dict[tuple[int, int], list[int]] = {}
        for index, span in enumerate(spans.clip(0, SQUARES // 2 - 1).astype(int).tolist()):
            for x in range(span[0], span[2] + 1):
                for y in range(span[1], span[3] + 1):
                    touching.setdefault((x * size, y * size), []).append(index)
        for (x, y), indices in touching.items():
            fine = fine_grass.copy()
            points = _fixed_point((corners[indices] - (x, y)) * OVERSAMPLE)
            for index, polygon in zip(indices, points, strict=True):
                cv2.fillConvexPoly(fine, polygon, colours[index], cv2.LINE_8, SHIFT)
            self._texture[y : y + size, x : x + size] = _halve(_halve(fine))

    def draw(self, env: Any) -> np.ndarray:
        opening = min(env.t, 1)
        zoom = 0.1 * stock.SCALE * (1 - opening) + FULL_ZOOM * opening
        ground = self._ground(env.car.hull, zoom)
        ground = cv2.flip(ground, 1) if env.mirrored else ground
        frame = np.concatenate([ground, self._dashboard(env.car, env.mirrored)])
        box, colour, clear = _car_sprite(self._side, zoom)
        frame[box] = colour + frame[box] * clear
        return frame

    def _ground(self, hull: Any, zoom: float) -> np.ndarray:
        # While the camera is far away one pixel spans many texels, so sample more finely.
        halvings = min(2, round(math.log2(FULL_ZOOM / zoom)))
        side = self._side << halvings
        rows = self._view_rows << halvings
        across = self._density * stock.WINDOW_W / (zoom * side)
        down = self._density * stock.WINDOW_H / (zoom * side)
        angle = hull.angle
        position = hull.position
        cos = math.cos(angle)
        sin = math.sin(angle)
        x = (position.x + stock.PLAYFIELD) * self._density - 0.5
        y = (position.y + stock.PLAYFIELD) * self._density - 0.5
        u = side * 0.5 - 0.5  # where the car is in the frame
        v = side * 0.75 - 0.5
        a = cos * across
        b = sin * down
        c = sin * across
        d = -cos * down
        to_texture = np.array([[a, b, x - a * u - b * v], [c, d, y - c * u - d * v]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        view = cv2.warpAffine(self._texture, to_texture, (side, rows), flags=flags)
        for _ in range(halvings):
            view = _halve(view)
        return view

    def _dashboard(self, car: Any, mirrored: bool) -> np.ndarray:
        """Speed, the four wheels' speeds, steering angle and turn rate."""
        side = self._side
        hull = car.hull
        sign = -1 if mirrored else 1
        wheels = [car.wheels[k] for k in ((1, 0, 3, 2) if mirrored else range(4))]
        speed = int(780 - 0.4 * hull.linearVelocity.length)
        steering = int(500 - 250 * sign * car.wheels[0].joint.angle)
        turning = int(750 - 20 * sign * hull.angularVelocity)
        strip = _gauge(side, (125, 150), (speed, 780), (255, 255, 255))
        for (left, colour), wheel in zip(WHEEL_GAUGES, wheels, strict=True):
            top = int(780 - 0.2 * wheel.omega)
            strip = cv2.add(strip, _gauge(side, (left, left + 25), (top, 780), colour))
        strip = cv2.add(strip, _gauge(side, (500, steering), (720, 760), (0, 255, 0)))
        return cv2.add(strip, _gauge(side, (750, turning), (720, 760), (255, 0, 0)))


def _halve(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _fixed_point(points: np.ndarray) -> np.ndarray:
    """OpenCV puts whole coordinates at pixel centres; ours are at pixel corners."""
    return np.rint((points - 0.5) * (1 << SHIFT)).astype(np.int32)


@lru_cache(maxsize=4096)
def _gauge(
    side: int, xs: tuple[int, int], ys: tuple[int, int], colour: tuple[int, int, int]
) -> np.ndarray:
    """The dashboard with one box on it, given in window pixels.

    It is shrunk by way of the stock frame's size, since agents read their speed from the blur.
    """
    size = stock.STATE_W

    def covered(ends: tuple[int, int], window: int) -> np.ndarray:
        low = min(ends) * size / window
        high = (max(ends) + 1) * size / window
        pixels = np.arange(size)
        return (np.minimum(high, pixels + 1) - np.maximum(low, pixels)).clip(0)

    cover = np.outer(covered(ys, stock.WINDOW_H)[size * 7 // 8 :], covered(xs, stock.WINDOW_W))
    cover = cv2.resize(cover, (side, side // 8), interpolation=cv2.INTER_AREA)
    return np.rint(cover[..., None] * colour).astype(np.uint8)


@cache
def _car_sprite(side: int, zoom: float) -> tuple[tuple[slice, slice], np.ndarray, np.ndarray]:
    """The car's place, colour and transparency. The camera follows it: only the zoom matters."""
    wheel = np.array([(-1, 1), (1, 1), (1, -1), (-1, -1)]) * (dynamics.WHEEL_W, dynamics.WHEEL_R)
    hull = (dynamics.HULL_POLY1, dynamics.HULL_POLY2, dynamics.HULL_POLY3, dynamics.HULL_POLY4)
    parts = [(wheel + place, (0, 0, 0, 255)) for place in dynamics.WHEELPOS]
    parts += [(np.array(polygon), (204, 0, 0, 255)) for polygon in hull]
    reach = side // 16
    fine = 12
    canvas = np.zeros((2 * reach * fine,) * 2 + (4,), np.uint8)
    for polygon, colour in parts:
        points = polygon * dynamics.SIZE * zoom * side / WINDOW * (1, -1) + reach
        cv2.fillConvexPoly(canvas, _fixed_point(points * fine), colour, cv2.LINE_8, SHIFT)
    sprite = cv2.resize(canvas, (2 * reach,) * 2, interpolation=cv2.INTER_AREA).astype(np.float32)
    row = side * 3 // 4
    column = side // 2
    box = slice(row - reach, row + reach), slice(column - reach, column + reach)
    return box, sprite[..., :3] + 0.5, (1 - sprite[..., 3:] / 255).repeat(3, -1)
