/-! Files, the layers that hold them, and the three-way merge. -/

namespace Forkback

abbrev Path := List String

/-- What a command sees: the content at each path, if a file is there. -/
abbrev Files := Path → Option String

inductive Change where
  /-- Writes a file. With no content it deletes one, as a whiteout does. -/
  | set (path : Path) (content : Option String)
  /-- Deletes all beneath a directory, as an opaque directory does. -/
  | clear (directory : Path)

/-- Newest change first. -/
abbrev Layer := List Change

/-- Top layer first. -/
abbrev Stack := List Layer

def overlay : Layer → Files → Files
  | [], below, p => below p
  | .set path content :: rest, below, p => if p = path then content else overlay rest below p
  | .clear directory :: rest, below, p =>
    if directory.isPrefixOf p then none else overlay rest below p

def visible : Stack → Files
  | [] => fun _ => none
  | top :: below => overlay top (visible below)

def Change.path : Change → Path
  | .set path _ | .clear path => path

/-- Every path at which a stack can show a file. -/
def paths (stack : Stack) : List Path :=
  (stack.flatten.map Change.path).eraseDups

/-- The layer that turns `old` into `new` at the given paths. -/
def difference (among : List Path) (old new : Files) : Layer :=
  (among.filter fun p => old p ≠ new p).map fun p => .set p (new p)

/-- Replaces the top `count` layers with their difference from those that stay. -/
def flatten (count : Nat) (stack : Stack) : Stack :=
  let below := stack.drop count
  difference (paths stack ++ paths below) (visible below) (visible stack) :: below

/-- Adds a layer. The depth at which it flattens is small, so that short runs reach it. -/
def push (layer : Layer) (stack : Stack) : Stack :=
  if stack.length < 4 then layer :: stack else flatten 3 (layer :: stack)

/-- Our files with their changes. -/
def combine (base ours theirs : Files) : Files :=
  fun p => if ours p = base p then theirs p else ours p

/-- Both sides changed a path, and not in the same way. -/
abbrev Conflict (base ours theirs : Files) (p : Path) : Prop :=
  ours p ≠ base p ∧ theirs p ≠ base p ∧ ours p ≠ theirs p

/-- No path was changed by both sides. -/
def Disjoint (base one other : Files) : Prop :=
  ∀ p, one p = base p ∨ other p = base p

/-- The layer that a merge puts on ours, or none if there is a conflict. -/
def mergeLayer (base ours theirs : Stack) : Option Layer :=
  let among := paths base ++ paths theirs
  if ∃ p ∈ among, Conflict (visible base) (visible ours) (visible theirs) p then none
  else difference among (visible ours) (combine (visible base) (visible ours) (visible theirs))

end Forkback
