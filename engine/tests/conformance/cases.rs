//! The cases: layers, and what they should compute for one row, written as plainly as possible.

use oxteam_engine::{LayerDesc, TableDesc};

use crate::harness::Input::{self, FloatRun, Floats, Ids, Probabilities};
use crate::harness::{Case, IDS};

const POOLINGS: [&str; 6] = ["sum", "mean", "sqrt", "max", "first", "last"];

fn layer<const N: usize>(name: &str, op: &str, inputs: [&str; N]) -> LayerDesc {
    LayerDesc::new(name, op, inputs)
}

fn case(
    inputs: impl Into<Vec<Input>>,
    layers: impl Into<Vec<LayerDesc>>,
    reference: impl Fn(&[Vec<f64>], &[Vec<f64>]) -> Vec<f64> + 'static,
) -> Case {
    Case {
        inputs: inputs.into(),
        table: None,
        layers: layers.into(),
        frozen: None,
        reference: Box::new(reference),
    }
}

fn wide(width: usize) -> Input {
    Floats(vec![width])
}

fn map(x: &[f64], f: impl Fn(f64) -> f64) -> Vec<f64> {
    x.iter().map(|x| f(*x)).collect()
}

fn zip(a: &[f64], b: &[f64], f: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| f(*a, *b)).collect()
}

fn mean(x: &[f64]) -> f64 {
    x.iter().sum::<f64>() / x.len() as f64
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn softmax(x: &[f64]) -> Vec<f64> {
    map(x, |z| z.exp() / map(x, f64::exp).iter().sum::<f64>())
}

fn linear(x: &[f64], w: &[f64], b: &[f64]) -> Vec<f64> {
    (0..b.len())
        .map(|j| b[j] + (0..x.len()).map(|i| x[i] * w[i * b.len() + j]).sum::<f64>())
        .collect()
}

fn cross(x: &[Vec<f64>], mixed: &[f64]) -> Vec<f64> {
    zip(&zip(&x[0], mixed, |a, b| a * b), &x[1], |a, b| a + b)
}

fn look_up(ids: &[f64], table: &[f64]) -> Vec<f64> {
    let dim = table.len() / IDS;
    ids.iter().flat_map(|id| &table[*id as usize * dim..][..dim]).copied().collect()
}

fn pool(pooling: &str, items: &[f64], dim: usize) -> Vec<f64> {
    let pool_column = |column: usize| {
        let values: Vec<f64> = items.iter().skip(column).step_by(dim).copied().collect();
        let (sum, count) = (values.iter().sum::<f64>(), values.len());
        match pooling {
            _ if count == 0 => 0.0,
            "sum" => sum,
            "mean" => sum / count as f64,
            "sqrt" => sum / (count as f64).sqrt(),
            "max" => values.into_iter().fold(f64::MIN, f64::max),
            "first" => values[0],
            _ => values[count - 1],
        }
    };
    (0..dim).map(pool_column).collect()
}

/// Calls `each(channel, y, x)` for every place of a window over a 2 x 7 x 5 image.
fn slide(
    channels: usize,
    size: usize,
    stride: usize,
    padding: usize,
    each: impl Fn(usize, isize, isize) -> f64,
) -> Vec<f64> {
    let corners = |length: usize| {
        (0..=length + 2 * padding - size)
            .step_by(stride)
            .map(move |at| at as isize - padding as isize)
    };
    let mut out = Vec::new();
    for channel in 0..channels {
        for y in corners(7) {
            out.extend(corners(5).map(|x| each(channel, y, x)));
        }
    }
    out
}

fn pixel(image: &[f64], channel: usize, y: isize, x: isize) -> f64 {
    if (0..7).contains(&y) && (0..5).contains(&x) {
        image[channel * 35 + y as usize * 5 + x as usize]
    } else {
        0.0
    }
}

fn images() -> Vec<Case> {
    let image = || [Floats(vec![2, 7, 5])];
    let conv = |(kernel, stride, padding): (usize, usize, usize)| {
        let conv = layer("y", "conv2d", ["a"])
            .with("filters", 3)
            .with("kernel", kernel)
            .with("stride", stride)
            .with("padding", padding);
        case(image(), [conv], move |x, p| {
            let taps = 2 * kernel * kernel;
            slide(3, kernel, stride, padding, |filter, top, left| {
                let at = |tap: usize| {
                    pixel(
                        &x[0],
                        tap / (kernel * kernel),
                        top + (tap / kernel % kernel) as isize,
                        left + (tap % kernel) as isize,
                    )
                };
                p[1][filter] + (0..taps).map(|tap| p[0][filter * taps + tap] * at(tap)).sum::<f64>()
            })
        })
    };
    let max_pool = |(size, stride): (usize, usize)| {
        case(
            image(),
            [layer("y", "max_pool2d", ["a"]).with("size", size).with("stride", stride)],
            move |x, _| {
                slide(2, size, stride, 0, |channel, top, left| {
                    (0..size * size)
                        .map(|at| {
                            pixel(
                                &x[0],
                                channel,
                                top + (at / size) as isize,
                                left + (at % size) as isize,
                            )
                        })
                        .fold(f64::MIN, f64::max)
                })
            },
        )
    };
    let convs = [(3, 1, 0), (3, 2, 1), (2, 3, 1), (5, 1, 2), (1, 1, 0)].map(conv);
    convs.into_iter().chain([(2, 2), (3, 1), (2, 3)].map(max_pool)).collect()
}

fn embeddings() -> Vec<Case> {
    let mut cases = Vec::new();
    // Widths with a loop of their own and without, in fixed and growing tables.
    for (dim, fixed) in [(1, true), (3, false), (4, true), (8, false), (15, true), (16, true)] {
        let table = TableDesc::new("t", dim);
        let table = Some(if fixed { table.rows(IDS as u64) } else { table });
        for pooling in POOLINGS {
            let embedding = layer("y", "embedding", ["a", "b", "c", "a"])
                .with("table", "t")
                .with("pool", pooling);
            let reference = move |x: &[Vec<f64>], p: &[Vec<f64>]| {
                [0, 1, 2, 0].map(|slot| pool(pooling, &look_up(&x[slot], &p[0]), dim)).concat()
            };
            cases.push(Case {
                table: table.clone(),
                ..case([Ids(None), Ids(Some(1)), Ids(Some(3))], [embedding], reference)
            });
        }
        for input in [Ids(None), Ids(Some(3))] {
            let unpooled = layer("y", "embedding", ["a"]).with("table", "t").with("pool", "none");
            cases.push(Case {
                table: table.clone(),
                ..case([input], [unpooled], |x, p| look_up(&x[0], &p[0]))
            });
        }
    }
    cases
}

/// Values with several readers, whose gradients must add up.
fn networks() -> Vec<Case> {
    let sequence = case(
        [Ids(None), Ids(Some(1))],
        [
            layer("items", "embedding", ["a"]).with("table", "t").with("pool", "none"),
            layer("gate", "linear", ["items"]).with("units", 1).with("activation", "sigmoid"),
            layer("gated", "mul", ["items", "gate"]),
            layer("history", "pool", ["gated"]).with("pool", "mean"),
            layer("peak", "pool", ["items"]).with("pool", "max"),
            layer("target", "embedding", ["b"]).with("table", "t"),
            layer("y", "add", ["history", "peak", "target"]),
        ],
        |x, p| {
            let items = look_up(&x[0], &p[0]);
            let gated: Vec<f64> = items
                .chunks(3)
                .flat_map(|item| map(item, |v| v * sigmoid(linear(item, &p[1], &p[2])[0])))
                .collect();
            zip(
                &zip(&pool("mean", &gated, 3), &pool("max", &items, 3), |a, b| a + b),
                &look_up(&x[1], &p[0]),
                |a, b| a + b,
            )
        },
    );
    let residual = case(
        [wide(5)],
        [
            layer("h1", "linear", ["a"]).with("units", 5).with("activation", "tanh"),
            layer("h2", "linear", ["h1"]).with("units", 5).with("activation", "relu"),
            layer("half", "scale", ["h1"]).with("scale", 0.5).with("activation", "sigmoid"),
            layer("square", "mul", ["h2", "h2"]),
            layer("y", "add", ["a", "h1", "half", "square", "a"]).with("activation", "tanh"),
        ],
        |x, p| {
            let h1 = map(&linear(&x[0], &p[0], &p[1]), f64::tanh);
            let h2 = map(&linear(&h1, &p[2], &p[3]), |v| v.max(0.0));
            (0..5)
                .map(|j| (2.0 * x[0][j] + h1[j] + sigmoid(0.5 * h1[j]) + h2[j] * h2[j]).tanh())
                .collect()
        },
    );
    vec![Case { table: Some(TableDesc::new("t", 3)), ..sequence }, residual]
}

fn recommender_ops() -> Vec<Case> {
    let pairs = |x: &[f64], dim: usize| -> Vec<f64> {
        let vectors: Vec<&[f64]> = x.chunks(dim).collect();
        let dot = |a: usize, b: usize| zip(vectors[a], vectors[b], |a, b| a * b).iter().sum();
        (0..vectors.len())
            .flat_map(|a| (0..a).map(move |b| (a, b)))
            .map(|(a, b)| dot(a, b))
            .collect()
    };
    let cvm = |x: &[f64]| [&[x[0].ln_1p(), x[1].ln_1p() - x[0].ln_1p()], &x[2..]].concat();
    let unary = |op: &str| layer("y", op, ["a"]);
    let mut cases = vec![
        case([FloatRun], [unary("dropout").with("rate", 0)], |x, _| x[0].clone()),
        case([wide(3), FloatRun], [layer("y", "expand", ["a", "b"])], |x, _| {
            x[0].repeat(x[1].len())
        }),
        case([Probabilities(2)], [unary("cvm")], move |x, _| cvm(&x[0])),
        case([Probabilities(8)], [unary("cvm").with("dim", 4)], move |x, _| {
            x[0].chunks(4).flat_map(cvm).collect()
        }),
        case([Probabilities(6)], [unary("cvm").with("dim", 3).with("use_cvm", false)], |x, _| {
            vec![x[0][2], x[0][5]]
        }),
        case([wide(9)], [unary("layer_norm").with("epsilon", 0.01)], |x, p| {
            let centred = map(&x[0], |v| v - mean(&x[0]));
            let deviation = (mean(&map(&centred, |v| v * v)) + 0.01).sqrt();
            (0..9).map(|j| centred[j] / deviation * p[0][j] + p[1][j]).collect()
        }),
        Case {
            frozen: Some("y"),
            ..case([wide(5)], [unary("data_norm")], |x, p| {
                (0..5).map(|j| (x[0][j] - p[1][j] / p[0][j]) * (p[0][j] / p[2][j]).sqrt()).collect()
            })
        },
    ];
    for (fields, dim) in [(2, 1), (5, 3), (3, 8)] {
        let [each, sum] = ["dot_pairs", "fm"].map(|op| [unary(op).with("dim", dim)]);
        cases.push(case([wide(fields * dim)], each, move |x, _| pairs(&x[0], dim)));
        cases.push(case([wide(fields * dim)], sum, move |x, _| {
            vec![pairs(&x[0], dim).iter().sum()]
        }));
    }
    cases
}

pub fn all() -> Vec<Case> {
    let unary = |op: &str| [layer("y", op, ["a"])];
    let binary = |op: &str| [layer("y", op, ["a", "b"])];
    let mut cases = vec![
        case([wide(9)], unary("relu"), |x, _| map(&x[0], |v| v.max(0.0))),
        case([wide(3)], unary("sigmoid"), |x, _| map(&x[0], sigmoid)),
        case([FloatRun], unary("tanh"), |x, _| map(&x[0], f64::tanh)),
        case([wide(7)], unary("softmax"), |x, _| softmax(&x[0])),
        case([wide(27)], unary("row_sum"), |x, _| vec![x[0].iter().sum()]),
        case([wide(3)], unary("add"), |x, _| x[0].clone()),
        case([wide(3)], unary("concat"), |x, _| x[0].clone()),
        case([wide(11), wide(11)], binary("add"), |x, _| zip(&x[0], &x[1], |a, b| a + b)),
        case([wide(5), wide(5)], binary("cross"), |x, p| cross(x, &linear(&x[1], &p[0], &p[1]))),
        case([wide(5), wide(5)], [layer("y", "cross", ["a", "b"]).with("rank", 2)], |x, p| {
            cross(x, &linear(&linear(&x[1], &p[0], &[0.0; 2]), &p[1], &p[2]))
        }),
        case([wide(5), wide(5)], binary("mul"), |x, _| zip(&x[0], &x[1], |a, b| a * b)),
        case([wide(5), wide(1)], binary("mul"), |x, _| map(&x[0], |a| a * x[1][0])),
        case([wide(1), wide(5)], binary("mul"), |x, _| map(&x[1], |b| b * x[0][0])),
        case(
            [wide(3), Ids(Some(2)), Floats(vec![3, 3])],
            [layer("y", "concat", ["a", "b", "c"])],
            |x, _| x.concat(),
        ),
        case(
            [wide(5)],
            [layer("y", "scale", ["a"]).with("scale", -3).with("bias", 0.25)],
            |x, _| map(&x[0], |v| 0.25 - 3.0 * v),
        ),
        case([wide(7)], [layer("y", "slice", ["a"]).with("start", 2).with("end", 5)], |x, _| {
            x[0][2..5].to_vec()
        }),
        case(
            [wide(5)],
            [layer("y", "linear", ["a"]).with("units", 3).with("bias", false)],
            |x, p| linear(&x[0], &p[0], &[0.0; 3]),
        ),
        case([wide(IDS), Ids(Some(1))], binary("softmax_cross_entropy"), |x, _| {
            vec![-softmax(&x[0])[x[1][0] as usize].ln()]
        }),
    ];
    for width in [1, 3] {
        cases.push(case([wide(width), wide(width)], binary("mse"), |x, _| {
            vec![mean(&zip(&x[0], &x[1], |p, t| (p - t).powi(2)))]
        }));
        cases.push(case(
            [wide(width), Probabilities(width)],
            binary("sigmoid_cross_entropy"),
            |x, _| {
                vec![mean(&zip(&x[0], &x[1], |z, y| {
                    -y * sigmoid(z).ln() - (1.0 - y) * (1.0 - sigmoid(z)).ln()
                }))]
            },
        ));
    }
    for (features, units) in [(1, 1), (13, 1), (1, 5), (7, 19), (19, 9), (5, 35)] {
        cases.push(case(
            [wide(features)],
            [layer("y", "linear", ["a"]).with("units", units)],
            |x, p| linear(&x[0], &p[0], &p[1]),
        ));
    }
    cases.extend(POOLINGS.map(|pooling| {
        case([FloatRun], [layer("y", "pool", ["a"]).with("pool", pooling)], move |x, _| {
            pool(pooling, &x[0], 1)
        })
    }));
    cases
        .into_iter()
        .chain(images())
        .chain(embeddings())
        .chain(networks())
        .chain(recommender_ops())
        .collect()
}
