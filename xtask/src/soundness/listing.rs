//! The functions of an assembly file, with the paths through them.

use std::collections::{HashMap, HashSet};

/// What `ring/mmio.rs` starts its comments in the assembly with.
const MARK: &str = "uct: ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86,
    Arm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

/// An instruction with single spaces, or the text of a mark in square brackets.
pub struct Step {
    pub text: String,
    pub line: usize,
    next: Vec<usize>,
    previous: Vec<usize>,
}

impl Step {
    pub fn mnemonic(&self) -> &str {
        self.text.split(' ').next().unwrap_or_default()
    }

    pub fn is_call(&self) -> bool {
        matches!(self.mnemonic(), "callq" | "bl" | "blr")
    }

    fn falls_through(&self) -> bool {
        !matches!(
            self.mnemonic(),
            "jmp" | "jmpq" | "retq" | "ud2" | "b" | "br" | "ret" | "brk"
        )
    }
}

pub struct Function {
    pub name: String,
    pub arch: Arch,
    pub steps: Vec<Step>,
}

impl Function {
    /// The first steps that `is_notable` on each path from step `from`. `None` stands for a path
    /// that leaves the function first.
    pub fn nearest(
        &self,
        from: usize,
        direction: Direction,
        is_notable: impl Fn(&Step) -> bool,
    ) -> Vec<Option<&Step>> {
        let (mut found, mut seen, mut open) = (Vec::new(), HashSet::new(), vec![from]);
        while let Some(index) = open.pop() {
            let step = &self.steps[index];
            let (others, is_edge) = match direction {
                Direction::Forward => (&step.next, step.next.is_empty()),
                Direction::Backward => (&step.previous, index == 0),
            };
            found.extend(is_edge.then_some(None));
            for &other in others.iter().filter(|&&other| seen.insert(other)) {
                match &self.steps[other] {
                    step if is_notable(step) => found.push(Some(step)),
                    _ => open.push(other),
                }
            }
        }
        found
    }

    fn link(&mut self, labels: &HashMap<&str, usize>) {
        for index in 0..self.steps.len() {
            let step = &self.steps[index];
            let target = step
                .text
                .rsplit(' ')
                .next()
                .and_then(|last| labels.get(last));
            let next = step
                .falls_through()
                .then_some(index + 1)
                .into_iter()
                .chain(target.copied());
            for next in next
                .filter(|&next| next < self.steps.len())
                .collect::<Vec<_>>()
            {
                self.steps[index].next.push(next);
                self.steps[next].previous.push(index);
            }
        }
    }
}

/// The functions that have a mark.
pub fn parse(text: &str, arch: Arch) -> Vec<Function> {
    let (mut functions, mut labels) = (Vec::new(), HashMap::new());
    let (mut name, mut steps) = ("", Vec::<Step>::new());
    for (line, text) in (1..).zip(text.lines().map(str::trim)) {
        let text = if let Some((_, mark)) = text.split_once(MARK) {
            format!("[{}]", mark.trim_end_matches("*/").trim())
        } else if let Some(label) = text.strip_suffix(':') {
            if label.starts_with(".LBB") {
                labels.insert(label, steps.len());
            } else if !label.starts_with(".L") {
                (name, steps, labels) = (label, Vec::new(), HashMap::new());
            } else if label.starts_with(".Lfunc_end")
                && steps.iter().any(|step| step.text.starts_with('['))
            {
                let (name, steps) = (name.to_owned(), std::mem::take(&mut steps));
                let mut function = Function { name, arch, steps };
                function.link(&labels);
                functions.push(function);
            }
            continue;
        } else if text.starts_with(|first: char| first.is_ascii_lowercase()) {
            text.split_whitespace().collect::<Vec<_>>().join(" ")
        } else {
            continue;
        };
        let (next, previous) = (Vec::new(), Vec::new());
        steps.push(Step {
            text,
            line,
            next,
            previous,
        });
    }
    functions
}
