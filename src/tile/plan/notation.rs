//! The text form of a plan, which is also how it is stored.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Cut, Instruction, Load, Merge, Partitioning, Plan};

impl Load {
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Staged(_) => "staged",
            Self::Async(_) => "async",
            Self::Tma(_) => "tma",
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let p = &self.partitioning;
        for (axis, cut) in [('m', p.m), ('n', p.n), ('k', p.k)] {
            write!(f, "{axis}{}x{}x{} ", cut.planes, cut.units, cut.registers)?;
        }
        write!(f, "v{} ", p.width)?;
        write!(f, "{} {}", self.instruction.name(), self.load.name())?;
        match self.load.stages() {
            0 => write!(f, " "),
            stages => write!(f, ":{stages} "),
        }?;
        match self.merge {
            Merge::Whole => write!(f, "whole"),
            Merge::Atomic(splits) => write!(f, "atomic:{splits}"),
            Merge::TmaAtomic(splits) => write!(f, "tma-atomic:{splits}"),
            Merge::Workspace(splits) => write!(f, "workspace:{splits}"),
            Merge::StreamK(cubes) => write!(f, "stream-k:{cubes}"),
        }
    }
}

/// Text that is not a [`Plan`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{found}` in a plan should be {expected}")]
pub struct ParsePlanError {
    found: String,
    expected: &'static str,
}

impl FromStr for Plan {
    type Err = ParsePlanError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bad = |found: &str, expected| ParsePlanError { found: found.into(), expected };
        let words: Vec<&str> = text.split_whitespace().collect();
        let &[m, n, k, width, instruction, load, merge] = words.as_slice() else {
            return Err(bad(text, "seven words, like `m1x1x8 n1x8x4 k1x1x4 v4 fma direct whole`"));
        };
        // The bound keeps the units of a cube within 64 bits.
        let small = |digits: &str| digits.parse().ok().filter(|count| (1..=256).contains(count));
        let cut = |word: &str, axis: char| {
            let counts: Option<Vec<usize>> = word.strip_prefix(axis).and_then(|it| it.split('x').map(small).collect());
            match counts.as_deref() {
                Some(&[planes, units, registers]) => Ok(Cut::new(planes, units, registers)),
                _ => Err(bad(word, "the axis, then planes x units x registers, each 1 to 256")),
            }
        };
        let counted = |word: &str, name: &str| {
            let count = word.strip_prefix(name)?.parse::<u32>().ok()?;
            (count > 0).then_some(count as usize)
        };
        Ok(Self {
            partitioning: Partitioning {
                m: cut(m, 'm')?,
                n: cut(n, 'n')?,
                k: cut(k, 'k')?,
                width: counted(width, "v").ok_or_else(|| bad(width, "a vector width, like `v4`"))?,
            },
            instruction: (Instruction::ALL.into_iter().find(|it| it.name() == instruction))
                .ok_or_else(|| bad(instruction, "`fma`, `matrix`, `mma` or `wgmma`"))?,
            load: (load == "direct")
                .then_some(Load::Direct)
                .or(counted(load, "staged:").map(Load::Staged))
                .or(counted(load, "async:").map(Load::Async))
                .or(counted(load, "tma:").map(Load::Tma))
                .ok_or_else(|| bad(load, "`direct`, `staged:N`, `async:N` or `tma:N`"))?,
            merge: (merge == "whole")
                .then_some(Merge::Whole)
                .or(counted(merge, "atomic:").map(Merge::Atomic))
                .or(counted(merge, "tma-atomic:").map(Merge::TmaAtomic))
                .or(counted(merge, "workspace:").map(Merge::Workspace))
                .or(counted(merge, "stream-k:").map(Merge::StreamK))
                .ok_or_else(|| bad(merge, "`whole`, `atomic:N`, `tma-atomic:N`, `workspace:N` or `stream-k:N`"))?,
        })
    }
}

impl Serialize for Plan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Plan {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
