//! Results that remember which way they were rounded, so that a second rounding does no harm.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
    NearestAway,
    TowardZero,
    Down,
    Up,
}

impl Rounding {
    #[inline]
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::NearestEven => value.round_ties_even(),
            Self::NearestAway => value.round(),
            Self::TowardZero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Exact {
    pub nearest: f64,
    /// This has the sign of the true result less `nearest`. It is 0 or NaN if nothing was lost.
    excess: f64,
}

impl From<f64> for Exact {
    fn from(nearest: f64) -> Self {
        Self { nearest, excess: 0.0 }
    }
}

impl Exact {
    pub fn integer(value: i128) -> Self {
        let nearest = value as f64;
        Self { nearest, excess: (value - nearest as i128).signum() as f64 }
    }

    /// Knuth's two-sum.
    #[inline]
    pub fn sum(a: f64, b: f64) -> Self {
        let nearest = a + b;
        let from_b = nearest - a;
        Self { nearest, excess: (a - (nearest - from_b)) + (b - from_b) }
    }

    #[inline]
    pub fn product(a: f64, b: f64) -> Self {
        let nearest = a * b;
        Self { nearest, excess: a.mul_add(b, -nearest) }
    }

    #[inline]
    pub fn multiply_add(a: f64, b: f64, c: f64) -> Self {
        let (nearest, product) = (a.mul_add(b, c), Self::product(a, b));
        let tail = Self::sum(c, product.excess);
        let head = Self::sum(product.nearest, tail.nearest);
        Self { nearest, excess: (head.nearest - nearest) + head.excess + tail.excess }
    }

    pub fn quotient(a: f64, b: f64) -> Self {
        let nearest = a / b;
        Self { nearest, excess: (-nearest).mul_add(b, a) * b.signum() }
    }

    pub fn square_root(a: f64) -> Self {
        let nearest = a.sqrt();
        Self { nearest, excess: (-nearest).mul_add(nearest, a) }
    }

    pub fn to_f64(self, rounding: Rounding) -> f64 {
        let Self { nearest, excess } = self;
        match rounding {
            Rounding::Down if excess < 0.0 => nearest.next_down(),
            Rounding::Up if excess > 0.0 => nearest.next_up(),
            Rounding::TowardZero if nearest > 0.0 => self.to_f64(Rounding::Down),
            Rounding::TowardZero if nearest < 0.0 => self.to_f64(Rounding::Up),
            _ => nearest,
        }
    }

    /// The neighbour with an odd mantissa, which rounds to any narrower format as the true result does.
    #[inline]
    pub fn to_odd(self) -> f64 {
        let Self { nearest, excess } = self;
        let is_even = nearest.to_bits() & 1 == 0;
        if is_even && excess > 0.0 {
            nearest.next_up()
        } else if is_even && excess < 0.0 {
            nearest.next_down()
        } else {
            nearest
        }
    }
}
