//! What the host can tell of a formula's values without reading its inputs.

use super::{Binary, Formula, Node, Unary};
use crate::tile::Element;

/// Past this many values, a node counts as able to take any.
const MOST: usize = 16;

impl Formula {
    /// Every value that the node `root` can take, if those are few. `of_read` tells the same of each read.
    pub fn outcomes(&self, root: usize, of_read: impl Fn(usize) -> Option<Vec<f32>>) -> Option<Vec<f32>> {
        let mut all: Vec<Option<Vec<f32>>> = Vec::new();
        for node in &self.nodes[..=root] {
            let outcomes = || match *node {
                Node::Read(nth) => of_read(nth),
                Node::Total(_) => None,
                Node::Scalar(nth) => Some(vec![self.scalars[nth]]),
                Node::Unary(function, of) => all[of].as_ref()?.iter().map(|it| unary(function, *it)).collect(),
                Node::Binary(function, lhs, rhs) => {
                    let (lhs, rhs) = (all[lhs].as_ref()?, all[rhs].as_ref()?);
                    lhs.iter().flat_map(|lhs| rhs.iter().map(|rhs| binary(function, *lhs, *rhs))).collect()
                }
                Node::Select(condition, if_true, if_false) => {
                    let truths = all[condition].as_deref().unwrap_or(&[0.0, 1.0]);
                    let branches = truths.iter().map(|it| all[if *it == 0.0 { if_false } else { if_true }].clone());
                    Some(branches.collect::<Option<Vec<_>>>()?.concat())
                }
            };
            let distinct = outcomes().map(|mut values| {
                values.sort_by(f32::total_cmp);
                values.dedup();
                values
            });
            all.push(distinct.filter(|it| it.len() <= MOST));
        }
        all.pop()?
    }
}

fn unary(function: Unary, x: f32) -> Option<f32> {
    Some(match function {
        Unary::Neg => -x,
        Unary::Tanh => x.tanh(),
        Unary::Not => f32::from(x == 0.0),
        Unary::Round(element) => rounded(x.into(), element),
        _ => return None,
    })
}

fn binary(function: Binary, lhs: f32, rhs: f32) -> Option<f32> {
    Some(match function {
        Binary::Add => lhs + rhs,
        Binary::Sub => lhs - rhs,
        Binary::Mul => lhs * rhs,
        Binary::Div => lhs / rhs,
        Binary::Max if !lhs.is_nan() && !rhs.is_nan() => lhs.max(rhs),
        Binary::Less => f32::from(lhs < rhs),
        Binary::LessOrEqual => f32::from(lhs <= rhs),
        _ => return None,
    })
}

/// The value that a tensor of this type would hold.
pub fn rounded(value: f64, element: Element) -> f32 {
    match element {
        Element::F32 => value as f32,
        Element::F16 => half::f16::from_f64(value).to_f32(),
        Element::Bf16 => half::bf16::from_f64(value).to_f32(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fill_is_followed_through_scalars_and_lost_in_a_tensor() {
        let mut formula = Formula::default();
        let [score, padding, future, bias] =
            [Node::Total(0), Node::Read(0), Node::Read(1), Node::Read(2)].map(|it| formula.push(it));
        let [fill, other_fill] = [-8.0, -100.0].map(|it| formula.scalar(it));
        let padded = formula.push(Node::Select(padding, fill, score));
        let masked = formula.push(Node::Select(future, other_fill, padded));
        let (scaled, biased) =
            (formula.with_scalar(Binary::Mul, masked, -0.5), formula.binary(Binary::Add, masked, bias));
        let under = |root, flag: f32| formula.outcomes(root, |nth| (nth == 0).then(|| vec![flag]));
        assert_eq!([under(scaled, 1.0), under(scaled, 0.0), under(biased, 1.0)], [Some(vec![4.0, 50.0]), None, None]);
    }
}
