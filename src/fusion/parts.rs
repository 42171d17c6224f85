//! Segments that run one after another.

use burn_cubecl::CubeDevice;
use burn_ir::OperationIr;

use super::bids::Bids;
use super::segment::{Context, Fallback, Runs, Segment};
use super::{streams, watch};

struct Part {
    /// Those of its operations, in the list that the fallback counts in.
    positions: Vec<usize>,
    operations: Vec<OperationIr>,
    segment: Box<dyn Segment>,
    runs: Runs,
}

#[derive(Default)]
pub struct Parts(Vec<Part>);

impl Parts {
    /// One segment, which takes the first `positions` of `block`.
    pub fn of(block: &[OperationIr], positions: &[usize], (segment, runs): (Box<dyn Segment>, Runs)) -> Self {
        let positions = positions[..segment.len()].to_vec();
        Self(vec![Part {
            operations: positions.iter().map(|&nth| block[nth].clone()).collect(),
            positions,
            segment,
            runs,
        }])
    }

    /// All of `operations`, each time by the best bid.
    pub fn by_bids(device: &CubeDevice, operations: &[OperationIr]) -> Self {
        let (mut parts, positions): (_, Vec<usize>) = (Self::default(), (0..operations.len()).collect());
        while parts.len() < operations.len() {
            let next =
                Self::of(operations, &positions[parts.len()..], Bids::over(device, &operations[parts.len()..]).head());
            parts = parts.then(next);
        }
        parts
    }

    pub fn then(mut self, later: Self) -> Self {
        self.0.extend(later.0);
        self
    }
}

impl Segment for Parts {
    fn len(&self) -> usize {
        self.0.iter().map(|it| it.positions.len()).sum()
    }

    fn max_relative_shape_id(&self) -> Option<usize> {
        self.0.iter().filter_map(|it| it.segment.max_relative_shape_id()).max()
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        for Part { positions, operations, segment, runs } in &mut self.0 {
            streams::in_order(operations, context, |context| segment.run(context, &|nth| fallback(positions[nth])));
            if *runs == Runs::OnBurn {
                watch::report_on_burn(operations, context);
            }
        }
    }
}
