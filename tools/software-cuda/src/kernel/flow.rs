//! Ranks a kernel's basic blocks, so that running a warp's lowest-ranked lanes first makes them reconverge as early as
//! they can. The ranks are a topological order in which each loop is contiguous. The order of the text would not do,
//! since compilers put unlikely blocks after the ones that follow them.

use std::collections::HashSet;

use crate::ptx::{Program, Symbol};

#[derive(Clone, Copy, Default)]
pub struct Position {
    pub starts_block: bool,
    pub rank: u32,
    /// The rank of lanes that come back to a loop's header. It makes them wait for the rest of the iteration.
    rank_on_return: u32,
}

impl Position {
    /// The rank of lanes that enter this block from another.
    pub fn rank_from(&self, origin: &Self) -> u32 {
        if self.rank <= origin.rank { self.rank_on_return } else { self.rank }
    }
}

/// The position of each instruction.
pub fn positions(program: &Program<'_>) -> Vec<Position> {
    let (starts, successors) = basic_blocks(program);
    let mut ranking = Ranking { successors, positions: vec![Position::default(); starts.len()], next_rank: 0 };
    ranking.rank_region(0, &(0..starts.len()).collect());

    let mut positions = Vec::new();
    for (block, &position) in ranking.positions.iter().enumerate() {
        positions.push(Position { starts_block: true, ..position });
        positions.resize(starts.get(block + 1).copied().unwrap_or(program.instructions.len()), position);
    }
    positions
}

/// The first instruction of each block, and the blocks that each can lead to.
fn basic_blocks(program: &Program<'_>) -> (Vec<usize>, Vec<Vec<usize>>) {
    let count = program.instructions.len();
    let jumps = |index: usize| matches!(program.instructions[index].opcode(), "bra" | "brx" | "exit");
    let destinations = |index: usize| {
        let mut found = Vec::new();
        for operand in &program.instructions[index].operands {
            operand.for_each_name(&mut |symbol| {
                if let Symbol::Label(label) = symbol {
                    found.push(program.labels[label]);
                }
            });
        }
        found
    };

    let mut starts = vec![0];
    for index in (0..count - 1).filter(|&index| jumps(index)) {
        starts.extend(destinations(index).into_iter().chain([index + 1]));
    }
    starts.sort_unstable();
    starts.dedup();

    let ends = starts.iter().skip(1).copied().chain([count]);
    let successors = ends.map(|end| {
        let falls_through = !jumps(end - 1) || program.instructions[end - 1].guard.is_some();
        let next = destinations(end - 1).into_iter().chain(falls_through.then_some(end));
        next.map(|index| starts.partition_point(|&start| start < index)).collect()
    });
    let successors = successors.collect();
    (starts, successors)
}

struct Ranking {
    successors: Vec<Vec<usize>>,
    positions: Vec<Position>,
    next_rank: u32,
}

impl Ranking {
    /// Ranks `header` and then the rest of `region`, as if no edge led back to `header`.
    fn rank_region(&mut self, header: usize, region: &HashSet<usize>) {
        self.positions[header].rank = self.take_rank();
        if region.len() > 1 {
            for component in self.components(header, region).iter().rev().skip(1) {
                self.rank_region(component[0], &component.iter().copied().collect());
            }
        }
        self.positions[header].rank_on_return = self.take_rank();
    }

    fn take_rank(&mut self) -> u32 {
        self.next_rank += 1;
        self.next_rank
    }

    /// The strongly connected components by Gabow's algorithm, in reverse topological order. Each starts with the block
    /// by which it was entered. An unrolled kernel has too many blocks for recursion.
    fn components(&self, header: usize, region: &HashSet<usize>) -> Vec<Vec<usize>> {
        let mut unvisited: HashSet<_> = region.iter().copied().filter(|&block| block != header).collect();
        let mut depths = vec![None; self.successors.len()];
        let (mut open, mut roots, mut components) = (vec![header], vec![0], Vec::new());
        let mut walk = vec![(header, self.successors[header].iter())];
        while let Some((block, successors)) = walk.last_mut() {
            match successors.next() {
                Some(&next) if unvisited.remove(&next) => {
                    depths[next] = Some(open.len());
                    roots.push(open.len());
                    open.push(next);
                    walk.push((next, self.successors[next].iter()));
                }
                Some(&next) => {
                    if let Some(depth) = depths[next] {
                        roots.truncate(roots.partition_point(|&root| root <= depth));
                    }
                }
                None => {
                    if let Some(root) = roots.pop_if(|root| open[*root] == *block) {
                        open[root..].iter().for_each(|&member| depths[member] = None);
                        components.push(open.split_off(root));
                    }
                    walk.pop();
                }
            }
        }
        components
    }
}
