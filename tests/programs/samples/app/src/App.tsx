export default function App() {
  const title: string = "Shop"
  return <h1>{title}</h1>
}
