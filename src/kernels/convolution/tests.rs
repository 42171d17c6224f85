//! Windows under every kind of plan, including those that only a GPU would pick.

use std::array::from_fn;

use super::window::Dimensions;
use super::{Convolution, Geometry, Image, Part, SIDES};
use crate::testing::{for_each_sample, integers, random_element, random_plan, read_rows, rounded, upload};
use crate::tile::Executor;
use crate::tune::Tunable;

fn strides([_, channels, depth, height, width]: Dimensions, channels_last: bool) -> Dimensions {
    let (pixel, channel) = if channels_last { (channels, 1) } else { (1, depth * height * width) };
    [channels * depth * height * width, channel, height * width * pixel, width * pixel, pixel]
}

/// The coordinates in the input, the weight and the output of every multiplication.
fn terms(geometry: &Geometry, [input, weight, output]: [Dimensions; 3]) -> Vec<[Dimensions; 3]> {
    let every = |shape: Dimensions| {
        let steps = strides(shape, false);
        (0..shape.iter().product()).map(move |index: usize| from_fn(|dim| index / steps[dim] % shape[dim]))
    };
    let term = |cell: Dimensions, mut tap: Dimensions| {
        let mut source = cell;
        (source[1], tap[0]) = (cell[1] / (weight[0] / geometry.groups) * weight[1] + tap[1], cell[1]);
        for (dim, motion) in (2..).zip(geometry.motions) {
            let padded = cell[dim] * motion.stride + tap[dim] * motion.dilation;
            source[dim] = padded.checked_sub(motion.padding.0).filter(|it| *it < input[dim])?;
        }
        Some([source, tap, cell])
    };
    let patch = [1, weight[1], weight[2], weight[3], weight[4]];
    every(output).flat_map(|cell| every(patch).filter_map(move |tap| term(cell, tap))).collect()
}

#[test]
fn sampled_plans_read_windows_and_write_every_cell() {
    for_each_sample(18, |executor @ Executor { client, hardware, .. }, sample, random| {
        let (sought, element) = (sample % 3, random_element(random));
        let mut sides = [3, 3, 4].map(|end| from_fn::<_, SIDES, _>(|_| random.usize(1..end)));
        let mut padding = from_fn(|_| (random.usize(..3), random.usize(..3)));
        let depth = if sample % 2 == 0 { 5 } else { 1 };
        if depth == 1 {
            sides.iter_mut().for_each(|it| it[0] = 1);
            padding[0] = (0, 0);
        }
        let [stride, dilation, kernel] = sides;
        let (groups, [inputs, outputs]) = (random.usize(1..3), from_fn(|_| random.choice([1, 3, 4, 8]).unwrap()));
        let geometry = Geometry::new(stride, padding, dilation, groups);
        let input = [random.usize(1..4), groups * inputs, depth, random.usize(5..12), random.usize(5..13)];
        let weight = [groups * outputs, inputs, kernel[0], kernel[1], kernel[2]];
        let shapes = [input, weight, Image::lifted(&geometry.output(&input, &weight).unwrap(), 1)];

        let mut layouts = shapes.map(|shape| strides(shape, random.bool()));
        let values = shapes.map(|shape| integers(shape.iter().product(), random));
        let [x, w, y] =
            from_fn(|nth| Image::new(upload(client, &values[nth], element), element, &shapes[nth], &layouts[nth]));
        let problem = match sought {
            0 => Convolution::input_gradient(Part::InputGradient, &geometry, &y, &w, shapes[0]),
            1 => Convolution::weight_gradient(&geometry, &x, &y, shapes[1]),
            _ => Convolution::output(&geometry, &x, &w, shapes[2]),
        };
        layouts[sought] = strides(shapes[sought], problem.channels_last);
        let mut expected = vec![0.0; values[sought].len()];
        for term in terms(&geometry, shapes) {
            let offset = |nth: usize| (0..2 + SIDES).map(|dim| term[nth][dim] * layouts[nth][dim]).sum::<usize>();
            expected[offset(sought)] +=
                [1, 2].map(|other| (sought + other) % 3).iter().map(|&nth| values[nth][offset(nth)]).product::<f32>();
        }

        let [rows, columns] = problem.extents();
        let result = executor.rows(rows, columns, element);
        problem
            .run(executor, random_plan(&*problem.family(), &problem.signature(), hardware, random), &result)
            .unwrap();
        let expected: Vec<f32> = expected.into_iter().map(|sum| rounded(sum, element)).collect();
        assert_eq!(read_rows(client, &result, expected.len()), expected, "{geometry:?}");
    });
}
