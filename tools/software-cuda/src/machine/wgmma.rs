//! Which of a warp's registers belong to a `wgmma` that has not been waited for.

use super::{Fallible, Fault, Register};
use crate::finding::Kind;

#[derive(Clone, Copy, Default)]
struct Ownership {
    /// The group of the latest `wgmma` that used the register.
    group: u32,
    /// How many fences the warp had passed when another instruction last wrote the register.
    written_after: u32,
}

/// Groups count from 1, and serve as the epochs of the warpgroup's reads of shared memory.
#[derive(Default)]
pub struct WgmmaPipeline {
    pub committed: u32,
    pub retired: u32,
    pub fences: u32,
    rows: Vec<Ownership>,
}

impl WgmmaPipeline {
    fn ownership(&mut self, register: Register) -> &mut Ownership {
        let row = register.row as usize;
        if row >= self.rows.len() {
            self.rows.resize(row + 1, Ownership::default());
        }
        &mut self.rows[row]
    }

    pub fn open_group(&self) -> u32 {
        self.committed + 1
    }

    /// Hands a register to a `wgmma`.
    pub fn lend(&mut self, register: Register) -> Fallible<()> {
        if self.ownership(register).written_after == self.fences {
            return Err(Fault::new(
                Kind::MissingFence,
                "no wgmma.fence follows the last write to this wgmma's registers",
            ));
        }
        self.ownership(register).group = self.open_group();
        Ok(())
    }

    /// Notes that another instruction uses a register.
    pub fn touch(&mut self, register: Register, is_written: bool) -> Fallible<()> {
        if self.ownership(register).group > self.retired {
            return Err(Fault::new(Kind::MissingWait, "a register is used before the wait_group of its wgmma"));
        }
        if is_written {
            self.ownership(register).written_after = self.fences;
        }
        Ok(())
    }

    /// Compilers put moves around inline assembly, and `ptxas` gives both ends one register. So a move is no use of a
    /// register, and only passes its state on.
    pub fn rename(&mut self, target: Register, source: Option<Register>) {
        *self.ownership(target) = source.map_or_else(Ownership::default, |source| *self.ownership(source));
    }
}
