/-! Files, the layers that hold them, and the three-way merge. -/

namespace Forkback

abbrev Path := List String

structure File where
  content : String
  /-- The value of an extended attribute. One stands for all, as each is merged on its own. -/
  xattr : Option String
  /-- Every path of this file, in order. There are several if it has hard links. -/
  names : List Path
  deriving DecidableEq

/-- What a command sees: the file at each path, if one is there. -/
abbrev Files := Path → Option File

inductive Change where
  /-- Writes a file. With none it deletes one, as a whiteout does. -/
  | set (path : Path) (file : Option File)
  /-- Deletes all beneath a directory, as an opaque directory does. -/
  | clear (directory : Path)

/-- Newest change first. -/
abbrev Layer := List Change

/-- Top layer first. -/
abbrev Stack := List Layer

def overlay : Layer → Files → Files
  | [], below, p => below p
  | .set path file :: rest, below, p => if p = path then file else overlay rest below p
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

/-- Merges one part of a file. It gives none if both sides changed that part differently. -/
def pick {α} [DecidableEq α] (base ours theirs : α) : Option α :=
  if ours = base then theirs else if theirs = base ∨ theirs = ours then ours else none

/-- Merges what is at a path. An attribute that both sides changed stays ours, unless we removed it. -/
def mergeFile (base ours theirs : Option File) : Option (Option File) := do
  let contentOf (file : Option File) := file.map (·.content)
  let some content ← pick (contentOf base) (contentOf ours) (contentOf theirs) | return none
  match base, ours, theirs with
  | some was, some own, some now =>
    let xattr := (pick was.xattr own.xattr now.xattr).getD (own.xattr <|> now.xattr)
    return some { own with content, xattr }
  | _, _, _ => return ours <|> theirs

/-- The names of a file with hard links, and otherwise nothing. -/
def tag (file : Option File) : List Path :=
  (file.map (·.names)).filter (·.length > 1) |>.getD []

/-- Gives merged files their names. Those that the merge left unequal are parted. -/
def relink (among : List Path) (base ours theirs merged : Files) : Files :=
  let chosen p := if tag (ours p) = tag (base p) then tag (theirs p) else tag (ours p)
  let bothChanged := among.filter fun p =>
    [tag (ours p), tag (theirs p)].all fun names => names ≠ [] ∧ names ≠ tag (base p)
  let group p := match bothChanged.find? fun q => tag (theirs q) = chosen p with
    | some q => tag (ours q)
    | none => chosen p
  let version p := (merged p).map fun file => (file.content, file.xattr)
  fun p => (merged p).map fun file =>
    let isSame q := q = p ∨ (group p ≠ [] ∧ group q = group p ∧ version q = version p)
    { file with names := among.filter fun q => isSame q }

/-- For when both sides changed a path: they may still have changed different parts of it. -/
def mergeByParts (base ours theirs : Stack) : Option Layer := do
  let among := (paths base ++ paths ours ++ paths theirs).eraseDups.mergeSort
  let (was, own, now) := (visible base, visible ours, visible theirs)
  let merged ← among.mapM fun p => (mergeFile (was p) (own p) (now p)).map (Change.set p)
  return difference among own (relink among was own now (visible [merged]))

/-- The layer that a merge puts on ours, or none if there is a conflict. -/
def mergeLayer (base ours theirs : Stack) : Option Layer :=
  let among := paths base ++ paths theirs
  if ∃ p ∈ among, Conflict (visible base) (visible ours) (visible theirs) p then
    mergeByParts base ours theirs
  else difference among (visible ours) (combine (visible base) (visible ours) (visible theirs))

end Forkback
