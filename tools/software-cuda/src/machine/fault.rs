//! The ways in which an instruction can fail to complete.

use super::{Mask, lanes_of};
use crate::finding::Kind;

pub type Outcome = Result<(), Stop>;
pub type Fallible<T> = Result<T, Box<Fault>>;

pub enum Stop {
    /// The instruction is tried again later.
    Wait(Wait),
    Fault(Box<Fault>),
}

#[derive(Clone, Copy)]
pub enum Wait {
    /// These lanes of the warp have yet to reach the instruction.
    Lanes(Mask),
    Barrier(usize),
    Mbarrier(usize),
    /// Another warp of the warpgroup has yet to issue its share of a `wgmma`.
    Warpgroup,
}

/// A finding that does not yet know its kernel, line and block.
#[derive(Debug)]
pub struct Fault {
    pub kind: Kind,
    pub lane: Option<usize>,
    pub detail: String,
}

impl Fault {
    #[cold]
    pub fn new(kind: Kind, detail: impl Into<String>) -> Box<Self> {
        Box::new(Self { kind, lane: None, detail: detail.into() })
    }

    #[cold]
    pub fn in_lane(mut self: Box<Self>, lane: usize) -> Box<Self> {
        self.lane = Some(lane);
        self
    }
}

impl From<Box<Fault>> for Stop {
    fn from(fault: Box<Fault>) -> Self {
        Self::Fault(fault)
    }
}

/// Acts for one lane after another, and blames the lane that fails.
#[inline(always)]
pub fn each_lane(mask: Mask, mut act: impl FnMut(usize) -> Fallible<()>) -> Outcome {
    for lane in lanes_of(mask) {
        act(lane).map_err(|fault| fault.in_lane(lane))?;
    }
    Ok(())
}

/// `alignment` is a power of two.
#[inline(always)]
pub fn check_alignment(address: u64, alignment: usize) -> Fallible<()> {
    if address & (alignment as u64 - 1) == 0 { Ok(()) } else { Err(misaligned(address, alignment)) }
}

#[cold]
fn misaligned(address: u64, alignment: usize) -> Box<Fault> {
    Fault::new(Kind::Misaligned, format!("the address {address:#x} is no multiple of {alignment}"))
}
