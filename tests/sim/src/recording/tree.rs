//! `nvidia-smi -q` as a tree, from its XML or its text.

use anyhow::{Context, Result, bail};

#[derive(Default)]
pub struct Node {
    /// In lower case with `_` between words, which makes most names alike in both forms.
    pub name: String,
    pub text: String,
    pub children: Vec<Node>,
}

impl Node {
    fn new(name: &str, text: &str, children: Vec<Node>) -> Self {
        let name = name.trim().to_lowercase().replace(' ', "_");
        Self {
            name,
            text: text.trim().into(),
            children,
        }
    }

    pub fn from_xml(text: &str) -> Result<Self> {
        fn convert(element: roxmltree::Node) -> Node {
            let children = element
                .children()
                .filter(roxmltree::Node::is_element)
                .map(convert);
            Node::new(
                element.tag_name().name(),
                element.text().unwrap_or_default(),
                children.collect(),
            )
        }
        let options = roxmltree::ParsingOptions {
            allow_dtd: true,
            ..Default::default()
        };
        Ok(convert(
            roxmltree::Document::parse_with_options(text, options)?.root_element(),
        ))
    }

    /// Lines of `Name : value`, nested by their indentation.
    pub fn from_text(text: &str) -> Self {
        let lines: Vec<_> = text
            .lines()
            .filter(|line| !line.trim().is_empty())
            .collect();
        Self::new("", "", Self::from_lines(&lines))
    }

    fn from_lines(mut lines: &[&str]) -> Vec<Self> {
        let depth = |line: &str| line.len() - line.trim_start().len();
        let mut nodes = Vec::new();
        while let [line, rest @ ..] = lines {
            let inside = rest
                .iter()
                .take_while(|next| depth(next) > depth(line))
                .count();
            let (name, text) = line.split_once(" : ").unwrap_or((line, ""));
            // A card's heading is `GPU` and its address.
            let name = if name.starts_with("GPU 0000") {
                "gpu"
            } else {
                name
            };
            nodes.push(Self::new(name, text, Self::from_lines(&rest[..inside])));
            lines = &rest[inside..];
        }
        nodes
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Self> {
        self.children.iter().filter(move |child| child.name == name)
    }

    /// All below it, in the order of the recording.
    pub fn descendants(&self) -> Vec<&Self> {
        let children = self.children.iter();
        children
            .flat_map(|child| [vec![child], child.descendants()].concat())
            .collect()
    }

    /// `path` is names joined by `/`, each with alternatives joined by `|`, the first preferred.
    /// A section that is `N/A` as a whole stands for all that would be in it.
    pub fn find(&self, path: &str) -> Option<&Self> {
        path.split('/').try_fold(self, |node, names| {
            let child = |name| node.children.iter().find(|child| child.name == name);
            if node.is_absent() {
                Some(node)
            } else {
                names.split('|').find_map(child)
            }
        })
    }

    /// Fails if it isn't there, so that a name that has changed can't pass for `N/A`.
    pub fn get(&self, path: &str) -> Result<&Self> {
        self.find(path)
            .with_context(|| format!("there is no {path}"))
    }

    pub fn is_absent(&self) -> bool {
        self.text == "N/A"
    }

    /// Without its unit, and times `scale`. `None` for `N/A`.
    pub fn scaled(&self, scale: f64) -> Result<Option<u64>> {
        let number = match self.text.as_str() {
            "N/A" => return Ok(None),
            "No" | "Not Active" | "Disabled" => 0.0,
            "Yes" | "Active" | "Enabled" => 1.0,
            text => match text.split([' ', 'x']).next().map(str::parse::<f64>) {
                Some(Ok(number)) => number,
                _ => bail!("{} is {text:?}", self.name),
            },
        };
        Ok(Some((number * scale).round() as u64))
    }

    pub fn number(&self) -> Result<Option<u64>> {
        self.scaled(1.0)
    }

    /// A number that must be there.
    pub fn required(&self, path: &str) -> Result<u64> {
        self.get(path)?
            .number()?
            .with_context(|| format!("{path} is N/A"))
    }
}
